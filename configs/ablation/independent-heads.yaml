# Each task is predicted by itself, and not jointly with the others.
model: {joint: false}
