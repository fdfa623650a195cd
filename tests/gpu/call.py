"""`python -m tests.gpu.call MODULE FUNCTION ARGUMENTS...`"""

import sys
from importlib import import_module

if __name__ == "__main__":
    module, function, *arguments = sys.argv[1:]
    getattr(import_module(module), function)(*arguments)
