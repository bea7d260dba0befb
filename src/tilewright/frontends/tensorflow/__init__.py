"""TensorFlow's formats, as ONNX models for the ONNX front end. Importing `conversion` imports TensorFlow."""
