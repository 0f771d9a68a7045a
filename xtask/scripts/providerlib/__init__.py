"""The parts of provider.py."""

import os

# ONNX Runtime reads these when it is imported: it is to report no usage, and to load the newest node tests.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["ALLOW_RELEASED_ONNX_OPSET_ONLY"] = "0"
