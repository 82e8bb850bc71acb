"""From a source to the engine that `build` writes: make the candidates, verify them, and choose one."""
