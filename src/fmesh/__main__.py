from fmesh._cli import main

raise SystemExit(main())
