"""The relay. `relay` takes a call in, `exchange` carries its bytes, and `metering` notes its facts."""
