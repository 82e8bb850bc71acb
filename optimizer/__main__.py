"""`python -m trtfuse`"""

from .cli import main

main()
