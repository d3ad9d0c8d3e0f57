"""How a direction becomes a change of the weights, Muon included."""
