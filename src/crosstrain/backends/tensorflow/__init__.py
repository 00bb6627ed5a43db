"""TensorFlow. Images are N×H×W×C throughout."""
