"""Runs first in every interpreter that the tests start. It imports no library, so a fresh interpreter stays fresh."""

import atexit
import gc

# Importing torch and transformers makes millions of objects that never die. By default the collector walks them
# again and again, and once more at exit.
gc.set_threshold(200_000)
atexit.register(gc.freeze)
