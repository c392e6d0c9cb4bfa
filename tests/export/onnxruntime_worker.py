"""Runs ONNX files for the tests, in ONNX Runtime's own Python environment.

It reads pickles of (file content, inputs by name) from stdin. For each, it writes a pickle of
the list of outputs or the error message.
"""

import pickle
import sys


def serve_requests():
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session, loaded_content = None, None
    while sys.stdin.buffer.peek():
        content, inputs = pickle.load(sys.stdin.buffer)
        try:
            if content != loaded_content:
                session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
                loaded_content = content
            response = session.run(None, inputs)
        except Exception as error:
            response = str(error)
        pickle.dump(response, sys.stdout.buffer)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    serve_requests()
