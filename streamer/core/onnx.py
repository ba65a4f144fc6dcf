"""Creates single-threaded ONNX Runtime sessions."""

from typing import Any

import onnxruntime


def create_onnx_session(graph: bytes) -> Any:
    # Needed if the host program imported ONNX Runtime before Streamer could disable telemetry.
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    # One inference is too small to parallelize, and idle worker threads would busy-wait.
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.enable_cpu_mem_arena = False
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
