"""Where an engine's time goes: measuring, joining with the inspector, saved profiles and the speed gate."""
