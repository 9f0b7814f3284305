import sys

from tntcomm._cli import main

sys.exit(main())
