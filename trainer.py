from quorumsgd.cli.trainer import main

raise SystemExit(main())
