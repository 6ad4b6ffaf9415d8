# Does training in simulated weather help in real fog and at night? UAVDT labels the weather of each sequence.
#   reid data import UAVDT --name uavdt
#   reid sweep real-weather
#   reid report real-weather --by weather
# Every model is scored on the unmodified test sequences, and --by splits the queries into daylight, fog and night.
# The training sequences keep their own real weather, so the comparison shows what simulation adds to it.
grid:
  dataset: [uavdt]
  method:
    - {name: unmodified, method: baseline}
    - {name: simulated-fog, method: baseline, set: {weather: mixed, mix: [clean, fog]}}
    - {name: simulated-night, method: baseline, set: {weather: mixed, mix: [clean, night]}}
    - {name: simulated-both, method: baseline, set: {weather: mixed, mix: [clean, fog, night]}}
    - {name: allweather, method: allweather, set: {weather: mixed, mix: [clean, fog, night]}}
  seed: [0, 1, 2]
set:
  image_size: 128  # Most of UAVDT's vehicles are far smaller than this.
  depth: ground
evaluate:
  weather: [clean]
