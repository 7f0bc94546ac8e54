"""CrossBeam (Shi, Dai, Ellis and Sutton, 2022): a learned, bottom-up search for a program."""
