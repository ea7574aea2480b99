"""Entry point for launchers: `torchrun -m wiener_bert_cli train ...`."""

from wiener_bert_cli.main import main

if __name__ == "__main__":
    raise SystemExit(main())
