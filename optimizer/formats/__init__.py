"""What trtfuse stores, and the checks against it. `docs/formats.md` describes each format."""
