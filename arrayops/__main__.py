from arrayops._cli import main

raise SystemExit(main())
