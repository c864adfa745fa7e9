"""The user's own readers and reconstructions: functions, ONNX, MONAI bundles and commands."""
