"""`python -m deltaflux`."""

import sys

from deltaflux.cli import main

sys.exit(main())
