"""From text to an answer. Each task is one module, and they share the runner."""
