from attnspec.cli import app

app(prog_name="attnspec")
