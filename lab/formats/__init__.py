"""What is stored or read as a file: experiments, results, packs, captured inputs and PTX text."""
