"""The stages Fuse, Unpad and Lower, which run the passes."""
