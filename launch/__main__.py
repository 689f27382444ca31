import sys

from shardmesh.launch.cli import main

sys.exit(main())
