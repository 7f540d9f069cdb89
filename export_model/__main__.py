from export_model.cli.main import main

main(prog_name="export-model")
