"""Choose a device and a precision, and bring a model's tensors there."""
