from flatsharp.cli import main

raise SystemExit(main())
