import sys

from trtserve.cli.main import main

sys.exit(main())
