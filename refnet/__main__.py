from refnet.cli import app

app(prog_name="refnet")
