"""What torch code needs of the hardware, in trainers and samplers alike: devices, memory and collectives."""
