"""A pretend Atlas A3: CANN's toolkit and runtime, and the little of torch_npu that ubep uses."""
