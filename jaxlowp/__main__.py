"""`python -m jaxlowp`."""

import sys

from jaxlowp.cli import main

sys.exit(main())
