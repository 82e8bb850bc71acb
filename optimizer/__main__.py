"""`python -m trtfuse`"""

from trtfuse.cli import main

main()
