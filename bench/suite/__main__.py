from bench.suite.judge import main

main()
