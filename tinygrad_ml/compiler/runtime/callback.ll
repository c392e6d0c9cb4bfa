; The kernel of every callback: it runs its native routine or, if there is none or that rejects an
; operand, calls a Python function and captures its exception.
; A ctypes callback would lose a KeyboardInterrupt, which Python raises before the first `try`.

; A microkernel and its arguments; see `codegen/microkernels.py`.
%Call = type { ptr, [15 x i64] }
; The start and end of the calls; the start, end and row stride of the table of offsets.
%Routine = type { ptr, ptr, ptr, ptr, i64 }
; A Python function without parameters, the list that receives its exception, and a routine.
%Callback = type { ptr, ptr, %Routine }

declare i32 @PyGILState_Ensure()
declare void @PyGILState_Release(i32)
declare ptr @PyObject_CallNoArgs(ptr)
declare ptr @PyErr_GetRaisedException()
declare i32 @PyList_Append(ptr, ptr)
declare void @Py_DecRef(ptr)

; Returns 0, or 1 if the function raised.
define i64 @call_python(ptr %callback, i64 %range_start, i64 %range_stop) nounwind {
entry:
  %fields = load %Callback, ptr %callback
  %calls = extractvalue %Callback %fields, 2, 0
  %calls_end = extractvalue %Callback %fields, 2, 1
  %first_offsets = extractvalue %Callback %fields, 2, 2
  %offsets_end = extractvalue %Callback %fields, 2, 3
  %offsets_stride = extractvalue %Callback %fields, 2, 4
  %has_routine = icmp ne ptr %calls, %calls_end
  br i1 %has_routine, label %start_matrix, label %python
start_matrix:
  %offsets = phi ptr [%first_offsets, %entry], [%next_offsets, %end_matrix]
  br label %run_call
run_call:
  %call = phi ptr [%calls, %start_matrix], [%next_call, %end_call]
  %microkernel = load ptr, ptr %call
  %arguments = getelementptr %Call, ptr %call, i64 0, i32 1
  %rejection = call i64 %microkernel(ptr %arguments, ptr %offsets, i64 0)
  %is_rejected = icmp ne i64 %rejection, 0
  br i1 %is_rejected, label %python, label %end_call
end_call:
  %next_call = getelementptr %Call, ptr %call, i64 1
  %has_next_call = icmp ne ptr %next_call, %calls_end
  br i1 %has_next_call, label %run_call, label %end_matrix
end_matrix:
  %next_offsets = getelementptr i8, ptr %offsets, i64 %offsets_stride
  %has_next_matrix = icmp ne ptr %next_offsets, %offsets_end
  br i1 %has_next_matrix, label %start_matrix, label %succeeded
succeeded:
  ret i64 0
python:
  %function = extractvalue %Callback %fields, 0
  %exceptions = extractvalue %Callback %fields, 1
  %gil_state = call i32 @PyGILState_Ensure()
  %result = call ptr @PyObject_CallNoArgs(ptr %function)
  %has_raised = icmp eq ptr %result, null
  br i1 %has_raised, label %capture, label %done
capture:
  %exception = call ptr @PyErr_GetRaisedException()
  call i32 @PyList_Append(ptr %exceptions, ptr %exception)
  br label %done
done:
  %reference = phi ptr [%result, %python], [%exception, %capture]
  call void @Py_DecRef(ptr %reference)
  call void @PyGILState_Release(i32 %gil_state)
  %status = zext i1 %has_raised to i64
  ret i64 %status
}
