from shardline.cli import main

main(prog_name="shardline")
