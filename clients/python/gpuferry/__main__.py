"""`python -m gpuferry` is the `gpuferry` command."""

from gpuferry.cli.main import app

if __name__ == "__main__":
    app(prog_name="gpuferry")
