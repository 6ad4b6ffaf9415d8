# The grid of Tran and Nguyen's weather paper, with the published recipes, all test splits and three seeds.
# Import the data first: reid data import VRU --name vru; reid data import UAV-VeID --name uav-veid
grid:
  dataset: [vru, uav-veid]
  method: [adasp, clipreid_rn50, clipreid_vit, msinet]
  weather: [clean, fog, rain]
  seed: [0, 1, 2]
