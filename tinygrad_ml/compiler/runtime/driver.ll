; The fixed part of every program: the loops over batches, stages, tasks and kernels, and the
; worker threads. Only tasks of a stage with one queue can fail, and the calling thread runs those.

; A kernel's function, its array of pointer arguments, and its indices per index of a task.
%KernelCall = type { ptr, ptr, i64 }
; The first kernel call, the end of the calls, and the start and stop of the index range.
%Task = type { ptr, ptr, i64, i64 }
; The first of one thread's tasks, and their count.
%Queue = type { ptr, i64 }
; The first queue, the queue count, and the number of slots that workers try to steal from.
%Stage = type { ptr, i64, i64 }
; One thread's shared state, 128 bytes long so that no two share a cache line. Slot 0 is the caller's.
%Slot = type {
  i64,  ; 0: the unclaimed tasks: the first index in the high 32 bits, the end index in the low ones
  ptr,  ; 1: the queue's tasks. Read only after a claim, since the job may otherwise have been freed
  i64,  ; 2: the number of unfinished tasks
  i64,  ; 3: the number of slots to steal from
  i64,  ; 4: 1 if the worker sleeps. Any other thread that resets it must release the lock
  ptr,  ; 5: a Python thread lock that is held except to wake the worker
  [10 x i64]
}
; The address of a word, such as a kernel argument, and the amount added to it after each batch.
%Cursor = type { ptr, i64 }
%Job = type {
  ptr, ptr,       ; 0, 1: the first stage and the end of the stages
  ptr,            ; 2: a slot for each queue of a stage; unused if no stage has several
  i64, i64,       ; 3, 4: the target batch count, and the completed batch count
  ptr, ptr, i64,  ; 5, 6, 7: all row indices, the port for one batch of them, and its size in bytes
  ptr, ptr, i64,  ; 8, 9, 10: all results, the port for one batch's result, and its size in bytes
  ptr, ptr        ; 11, 12: the first cursor and the end of the cursors
}

declare ptr @memcpy(ptr, ptr, i64)
declare i32 @yield_cpu()
; Python's portable locks. They need neither the GIL nor a thread state.
declare i32 @PyThread_acquire_lock_timed(ptr, i64, i32)
declare void @PyThread_release_lock(ptr)

; Returns the kernel call that failed, or null.
define internal ptr @run_task(ptr %task) nounwind {
entry:
  %task_fields = load %Task, ptr %task
  %first = extractvalue %Task %task_fields, 0
  %end = extractvalue %Task %task_fields, 1
  %start = extractvalue %Task %task_fields, 2
  %stop = extractvalue %Task %task_fields, 3
  br label %loop
loop:
  %current = phi ptr [%first, %entry], [%next, %call]
  %finished = icmp eq ptr %current, %end
  br i1 %finished, label %done, label %call
call:
  %fields = load %KernelCall, ptr %current
  %kernel = extractvalue %KernelCall %fields, 0
  %arguments = extractvalue %KernelCall %fields, 1
  %scale = extractvalue %KernelCall %fields, 2
  %range_start = mul i64 %start, %scale
  %range_stop = mul i64 %stop, %scale
  %status = call i64 %kernel(ptr %arguments, i64 %range_start, i64 %range_stop)
  %next = getelementptr %KernelCall, ptr %current, i64 1
  %succeeded = icmp eq i64 %status, 0
  br i1 %succeeded, label %loop, label %failed
failed:
  ret ptr %current
done:
  ret ptr null
}

; Runs the unclaimed tasks of %slot: the owner from the front, a thief from the back.
; Returns whether it ran any.
define internal i1 @drain_slot(ptr %slot, i1 %is_owner) nounwind {
entry:
  %tasks_pointer = getelementptr %Slot, ptr %slot, i64 0, i32 1
  %unfinished_pointer = getelementptr %Slot, ptr %slot, i64 0, i32 2
  %increment = select i1 %is_owner, i64 4294967296, i64 -1
  br label %poll
poll:
  %has_run = phi i1 [false, %entry], [%has_run, %claim], [true, %run]
  %unclaimed = load atomic i64, ptr %slot monotonic, align 8
  %first = lshr i64 %unclaimed, 32
  %end = and i64 %unclaimed, 4294967295
  %is_empty = icmp eq i64 %first, %end
  br i1 %is_empty, label %done, label %claim
claim:
  %remaining = add i64 %unclaimed, %increment
  %exchange = cmpxchg ptr %slot, i64 %unclaimed, i64 %remaining acquire monotonic
  %is_claimed = extractvalue { i64, i1 } %exchange, 1
  br i1 %is_claimed, label %run, label %poll
run:
  %last = sub i64 %end, 1
  %index = select i1 %is_owner, i64 %first, i64 %last
  %tasks = load ptr, ptr %tasks_pointer
  %task = getelementptr %Task, ptr %tasks, i64 %index
  call ptr @run_task(ptr %task)
  atomicrmw sub ptr %unfinished_pointer, i64 1 release
  br label %poll
done:
  ret i1 %has_run
}

; Drains the first %slot_count slots other than %own_index, starting after it.
define internal void @steal_tasks(ptr %slots, i64 %own_index, i64 %slot_count) nounwind {
entry:
  br label %loop
loop:
  %distance = phi i64 [1, %entry], [%next_distance, %steal]
  %has_victim = icmp ult i64 %distance, %slot_count
  br i1 %has_victim, label %steal, label %done
steal:
  %unwrapped_index = add i64 %own_index, %distance
  %index = urem i64 %unwrapped_index, %slot_count
  %slot = getelementptr %Slot, ptr %slots, i64 %index
  call i1 @drain_slot(ptr %slot, i1 false)
  %next_distance = add i64 %distance, 1
  br label %loop
done:
  ret void
}

; Busy-waits for the first few microseconds, then yields the CPU on every call.
define internal void @back_off(i64 %spin_count) nounwind {
  %should_yield = icmp ugt i64 %spin_count, 400
  br i1 %should_yield, label %yield, label %spin
yield:
  call i32 @yield_cpu()
  ret void
spin:
  call void @hint_spin_loop()
  ret void
}

define internal void @wake_worker(ptr %slot) nounwind {
entry:
  %sleeping_pointer = getelementptr %Slot, ptr %slot, i64 0, i32 4
  %sleeping = load atomic i64, ptr %sleeping_pointer monotonic, align 8
  %may_sleep = icmp ne i64 %sleeping, 0
  br i1 %may_sleep, label %reset, label %done
reset:
  %previous = atomicrmw xchg ptr %sleeping_pointer, i64 0 acq_rel
  %must_release = icmp ne i64 %previous, 0
  br i1 %must_release, label %release, label %done
release:
  %lock_pointer = getelementptr %Slot, ptr %slot, i64 0, i32 5
  %lock = load ptr, ptr %lock_pointer
  call void @PyThread_release_lock(ptr %lock)
  br label %done
done:
  ret void
}

; Blocks until @wake_worker, or for at most %timeout microseconds. Returns false on a timeout.
define internal i1 @wait_for_tasks(ptr %slot, i64 %timeout) nounwind {
entry:
  %unfinished_pointer = getelementptr %Slot, ptr %slot, i64 0, i32 2
  %sleeping_pointer = getelementptr %Slot, ptr %slot, i64 0, i32 4
  %lock_pointer = getelementptr %Slot, ptr %slot, i64 0, i32 5
  %lock = load ptr, ptr %lock_pointer
  store atomic i64 1, ptr %sleeping_pointer release, align 8
  fence seq_cst  ; with that in @run_parallel_stage: the caller sees the flag, or this sees the tasks
  %unfinished_count = load atomic i64, ptr %unfinished_pointer monotonic, align 8
  %has_tasks = icmp ne i64 %unfinished_count, 0
  br i1 %has_tasks, label %reset, label %sleep
sleep:
  %status = call i32 @PyThread_acquire_lock_timed(ptr %lock, i64 %timeout, i32 0)
  %is_woken = icmp eq i32 %status, 1
  br i1 %is_woken, label %woken, label %reset
reset:
  %previous = atomicrmw xchg ptr %sleeping_pointer, i64 0 acq_rel
  %is_release_due = icmp eq i64 %previous, 0
  br i1 %is_release_due, label %reacquire, label %done
reacquire:
  call i32 @PyThread_acquire_lock_timed(ptr %lock, i64 -1, i32 0)
  br label %woken
woken:
  ret i1 true
done:
  ret i1 %has_tasks
}

; A worker thread's loop. It sleeps after about a millisecond without a task, and returns
; after sleeping for %timeout microseconds.
define void @run_worker(ptr %slots, i64 %index, i64 %timeout) nounwind {
entry:
  %slot = getelementptr %Slot, ptr %slots, i64 %index
  %victim_count_pointer = getelementptr %Slot, ptr %slot, i64 0, i32 3
  br label %sleep
sleep:
  %is_woken = call i1 @wait_for_tasks(ptr %slot, i64 %timeout)
  br i1 %is_woken, label %poll, label %done
poll:
  %spin_count = phi i64 [0, %sleep], [0, %steal], [%next_spin_count, %idle]
  %has_run = call i1 @drain_slot(ptr %slot, i1 true)
  br i1 %has_run, label %steal, label %idle
steal:
  %victim_count = load atomic i64, ptr %victim_count_pointer monotonic, align 8
  call void @steal_tasks(ptr %slots, i64 %index, i64 %victim_count)
  br label %poll
idle:
  call void @back_off(i64 %spin_count)
  %next_spin_count = add i64 %spin_count, 1
  %spin_limit_reached = icmp ugt i64 %spin_count, 2000
  br i1 %spin_limit_reached, label %sleep, label %poll
done:
  ret void
}

; The caller steals every task that is still unclaimed, so it never waits for a worker that is
; asleep, preempted between tasks or absent.
define internal void @run_parallel_stage(ptr %queues, i64 %queue_count, i64 %victim_count, ptr %slots) nounwind {
entry:
  br label %publish
publish:
  %index = phi i64 [0, %entry], [%next_index, %publish]
  %queue_pointer = getelementptr %Queue, ptr %queues, i64 %index
  %queue = load %Queue, ptr %queue_pointer
  %tasks = extractvalue %Queue %queue, 0
  %task_count = extractvalue %Queue %queue, 1
  %slot = getelementptr %Slot, ptr %slots, i64 %index
  %tasks_pointer = getelementptr %Slot, ptr %slot, i64 0, i32 1
  %unfinished_pointer = getelementptr %Slot, ptr %slot, i64 0, i32 2
  %victim_count_pointer = getelementptr %Slot, ptr %slot, i64 0, i32 3
  store ptr %tasks, ptr %tasks_pointer
  store atomic i64 %task_count, ptr %unfinished_pointer monotonic, align 8
  store atomic i64 %victim_count, ptr %victim_count_pointer monotonic, align 8
  store atomic i64 %task_count, ptr %slot release, align 8
  %next_index = add i64 %index, 1
  %is_published = icmp eq i64 %next_index, %queue_count
  br i1 %is_published, label %published, label %publish
published:
  fence seq_cst
  br label %wake
wake:
  %worker_index = phi i64 [1, %published], [%next_worker_index, %wake]
  %worker_slot = getelementptr %Slot, ptr %slots, i64 %worker_index
  call void @wake_worker(ptr %worker_slot)
  %next_worker_index = add i64 %worker_index, 1
  %are_awake = icmp eq i64 %next_worker_index, %queue_count
  br i1 %are_awake, label %run, label %wake
run:
  call i1 @drain_slot(ptr %slots, i1 true)
  call void @steal_tasks(ptr %slots, i64 0, i64 %queue_count)
  br label %wait
wait:
  %finished_count = phi i64 [0, %run], [%next_finished_count, %advance], [%finished_count, %idle]
  %spin_count = phi i64 [0, %run], [%spin_count, %advance], [%next_spin_count, %idle]
  %awaited_pointer = getelementptr %Slot, ptr %slots, i64 %finished_count, i32 2
  %unfinished_count = load atomic i64, ptr %awaited_pointer acquire, align 8
  %is_finished = icmp eq i64 %unfinished_count, 0
  br i1 %is_finished, label %advance, label %idle
idle:
  call void @back_off(i64 %spin_count)
  %next_spin_count = add i64 %spin_count, 1
  br label %wait
advance:
  %next_finished_count = add i64 %finished_count, 1
  %are_finished = icmp eq i64 %next_finished_count, %queue_count
  br i1 %are_finished, label %done, label %wait
done:
  ret void
}

; Runs each stage once; there is at least one, and no queue is empty. Returns as @run_task does.
define internal ptr @run_stages(ptr %first, ptr %end, ptr %slots) nounwind {
entry:
  br label %loop
loop:
  %stage = phi ptr [%first, %entry], [%next, %advance]
  %fields = load %Stage, ptr %stage
  %queues = extractvalue %Stage %fields, 0
  %queue_count = extractvalue %Stage %fields, 1
  %victim_count = extractvalue %Stage %fields, 2
  %is_serial = icmp eq i64 %queue_count, 1
  br i1 %is_serial, label %serial, label %parallel
parallel:
  call void @run_parallel_stage(ptr %queues, i64 %queue_count, i64 %victim_count, ptr %slots)
  br label %advance
serial:
  %queue = load %Queue, ptr %queues
  %tasks = extractvalue %Queue %queue, 0
  %task_count = extractvalue %Queue %queue, 1
  br label %run
run:
  %index = phi i64 [0, %serial], [%next_index, %next_task]
  %task = getelementptr %Task, ptr %tasks, i64 %index
  %failed_call = call ptr @run_task(ptr %task)
  %succeeded = icmp eq ptr %failed_call, null
  br i1 %succeeded, label %next_task, label %failed
next_task:
  %next_index = add i64 %index, 1
  %has_next_task = icmp ne i64 %next_index, %task_count
  br i1 %has_next_task, label %run, label %advance
advance:
  %next = getelementptr %Stage, ptr %stage, i64 1
  %has_next = icmp ne ptr %next, %end
  br i1 %has_next, label %loop, label %done
failed:
  ret ptr %failed_call
done:
  ret ptr null
}

define internal void @advance_cursors(ptr %first, ptr %end) nounwind {
entry:
  br label %loop
loop:
  %cursor = phi ptr [%first, %entry], [%next, %advance]
  %finished = icmp eq ptr %cursor, %end
  br i1 %finished, label %done, label %advance
advance:
  %fields = load %Cursor, ptr %cursor
  %argument = extractvalue %Cursor %fields, 0
  %step = extractvalue %Cursor %fields, 1
  %row = load ptr, ptr %argument
  %next_row = getelementptr i8, ptr %row, i64 %step
  store ptr %next_row, ptr %argument
  %next = getelementptr %Cursor, ptr %cursor, i64 1
  br label %loop
done:
  ret void
}

; Runs the stages for each remaining batch; there is at least one. Returns as @run_task does.
define ptr @run_job(ptr %job) nounwind {
entry:
  %fields = load %Job, ptr %job
  %first = extractvalue %Job %fields, 0
  %end = extractvalue %Job %fields, 1
  %slots = extractvalue %Job %fields, 2
  %target_batch_count = extractvalue %Job %fields, 3
  %initial_batch_count = extractvalue %Job %fields, 4
  %row_indices = extractvalue %Job %fields, 5
  %row_index_port = extractvalue %Job %fields, 6
  %row_index_nbytes = extractvalue %Job %fields, 7
  %results = extractvalue %Job %fields, 8
  %result_port = extractvalue %Job %fields, 9
  %result_nbytes = extractvalue %Job %fields, 10
  %cursors_start = extractvalue %Job %fields, 11
  %cursors_end = extractvalue %Job %fields, 12
  %count_pointer = getelementptr %Job, ptr %job, i64 0, i32 4
  br label %batch
batch:
  %batch_index = phi i64 [%initial_batch_count, %entry], [%completed_batch_count, %store_result]
  %row_index_offset = mul i64 %batch_index, %row_index_nbytes
  %batch_row_indices = getelementptr i8, ptr %row_indices, i64 %row_index_offset
  call ptr @memcpy(ptr %row_index_port, ptr %batch_row_indices, i64 %row_index_nbytes)
  %failed_call = call ptr @run_stages(ptr %first, ptr %end, ptr %slots)
  %succeeded = icmp eq ptr %failed_call, null
  br i1 %succeeded, label %store_result, label %exit
store_result:
  %result_offset = mul i64 %batch_index, %result_nbytes
  %batch_result = getelementptr i8, ptr %results, i64 %result_offset
  call ptr @memcpy(ptr %batch_result, ptr %result_port, i64 %result_nbytes)
  call void @advance_cursors(ptr %cursors_start, ptr %cursors_end)
  %completed_batch_count = add i64 %batch_index, 1
  store i64 %completed_batch_count, ptr %count_pointer
  %has_next = icmp slt i64 %completed_batch_count, %target_batch_count
  br i1 %has_next, label %batch, label %exit
exit:
  ret ptr %failed_call
}
