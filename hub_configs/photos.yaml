# The bundled model for photographs, adapted to your images and descriptions. It is fitted without gradient steps.
model: photos
