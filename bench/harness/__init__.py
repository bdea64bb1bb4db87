"""What every section uses: its inputs, the programs that it runs, and a model to run them on."""
