# The TVRVI paper's datasets, each also scored on VehicleID without training on it. Import them first:
#   reid data import VeRi --name veri-776; reid data import VeRI-Wild --name veri-wild
#   reid data import VRAI --name vrai --holdout 0.2; reid data import VehicleID --name vehicleid
# Then train a parser on view labels, which for VRAI must include aerial images, and name it:
#   reid views train LABELS --out parser.safetensors; reid sweep tvrvi --set parser=parser.safetensors
grid:
  dataset: [veri-776, vrai, veri-wild]
  method: [tvrvi]
  seed: [0, 1, 2]
evaluate:
  datasets: [vehicleid]
  splits: [test, holdout, small, medium, large]
