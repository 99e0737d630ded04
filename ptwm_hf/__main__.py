from ptwm_hf.cli import main

main()
