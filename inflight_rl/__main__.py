from inflight_rl.cli import main

main()
