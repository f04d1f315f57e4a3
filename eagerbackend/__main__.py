import sys

from eagerbackend._cli import main

sys.exit(main())
