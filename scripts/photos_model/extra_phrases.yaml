# Phrases that WordNet lacks, or that its metadata cannot separate from non-visual ones. Lists are comma-separated.
color: >
  red, orange, yellow, green, blue, purple, pink, brown, black, white, grey, golden, silver, beige, turquoise,
  colorful, black and white
material: >
  wooden, metal, plastic, glass, stone, brick, concrete, ceramic, leather, knitted, woven, rubber, steel, marble, denim,
  wicker, porcelain, bronze, copper, aluminum, bamboo, velvet, silk, lace, plush, inflatable, paper, cardboard
quality: >
  striped, spotted, checkered, plaid, floral, dotted, furry, fluffy, shiny, rusty, transparent, wet, muddy, dusty,
  snowy, frozen, burning, broken, cracked, crumpled, folded, torn, ruined, antique, modern, tiny, huge, tall, round,
  square, curved, spiral, empty, crowded, open, closed, sliced, fried, grilled, baked, raw, ripe, rotten, dried,
  blooming, painted, carved, glowing, dark, bright, foggy, cloudy, sunny, rainy, stormy, rocky, sandy, grassy, leafy,
  wrinkled, braided, bumpy, smooth, stacked, tangled, wrapped, packaged, parked, upside down, symmetrical, handwritten,
  decorated, damaged, flooded, abandoned, overgrown, messy, tidy, small, large, little, long
# Words for people say only what a picture shows of their age, number or activity.
people: >
  a person, people, a man, a woman, a child, a boy, a girl, a baby, a toddler, children, men, women, boys, girls,
  a couple, a family, a crowd, a group of people, two people, three people, a team, an audience, a player, a cyclist,
  a surfer, a skier, a snowboarder, a skateboarder, a climber, a hiker, a runner, a swimmer, a rider, a dancer,
  a musician, a singer, a chef, a worker, a firefighter, a soldier, a police officer, an astronaut, a bride, a clown,
  a diver, a face, a hand, feet, an eye, hair, a beard, a smile, a tattoo
thing: >
  a smartphone, a tablet computer, an e-reader, a smartwatch, a game controller, a usb stick, a charging cable,
  earbuds, a router, a flat screen tv, a 3d printer, a quadcopter drone, an electric scooter, an suv, a wind turbine,
  a solar panel, a face mask, a hoodie, a yoga mat, a paddleboard, a qr code, a barcode, a receipt, an invoice,
  a passport, a business card, a ticket, a menu, a poster, a sign, a street sign, a logo, a flag, a map, a chart,
  a diagram, a table of numbers, a spreadsheet, a document, a letter, a newspaper, a book cover, handwriting, text,
  sheet music, source code, a web page, a chat message, a presentation slide, a whiteboard, graffiti, a banknote,
  a coin, a stamp, a symbol, an icon, an emoji, a number, a pattern, a shadow, a reflection, fireworks, smoke, fire,
  a splash, bubbles, a wave, a rainbow, lightning, an aurora, stars, the moon, the sun, a galaxy, a planet, the sky,
  clouds, a sunset, a sunrise, autumn leaves, a selfie, a wedding, a birthday party, a concert, a parade, a protest,
  a graduation, a picnic, a meeting, a race, a festival, christmas, halloween, a brain, a skull, a skeleton, teeth,
  a heart, a dragon, a unicorn, a robot, lego, ramen, pho, pad thai, bibimbap, kimchi, dim sum, bubble tea, a smoothie,
  a latte, a macaron, churros, naan, shawarma, a wrap, a poke bowl, a plastic bottle, a glass bottle, a glass jar,
  a tin can, a drink can, a cardboard box, a plastic container, a paper cup, a milk carton, a juice carton, packaging,
  litter, a pothole, a crack, a stain, a circuit board, a product, fruit, vegetables, food, a vehicle,
  water, milk, juice, rice, bread, cheese, meat, snow, sand, grass, mud, ice, paper, cardboard, glass, metal, plastic,
  wood, a field, cars, boats, flowers, trees, rocks, buildings, books, shoes, toys
animal: an animal, dogs, two dogs, cats, birds, horses, cows
style: >
  a drawing, a pencil sketch, a line drawing, a cartoon, an anime picture, a comic, clip art, pixel art,
  an oil painting, a watercolor, an engraving, an illustration, a 3d render, a video game, a screenshot, a meme,
  a scanned page, a collage, a close-up, a portrait, a landscape, a panorama, an aerial view, a satellite image,
  a silhouette, a black and white photo, a sepia photo, an old photo, a blurry photo, an overexposed photo,
  a dark photo, a long exposure, a macro photo, an x-ray, an mri scan, an ultrasound, a microscope image,
  a thermal image, a still life, an abstract picture, a texture, a blank picture
scene: >
  on grass, on a beach, on sand, on a street, on a sidewalk, on a road, on a highway, on a trail, on a bridge,
  on a mountain, on a hill, on a cliff, on rocks, on a lake, on ice, on a farm, on a stage, on a track, on a court,
  on a playground, on a table, on a plate, on a shelf, on a desk, on a bed, on a sofa, on a bench, on the floor,
  on a wall, on stairs, on a roof, on a boat, on a branch, on a flower, on a leaf, on a screen, on a runway,
  on a white background, on a black background, on a construction site, on a dock, on the coast, in the snow,
  in the water, in the sea, in a river, in a pool, in the rain, in fog, in the sky, in the air, in a field,
  in a forest, in a park, in a garden, in a yard, in the desert, in the mountains, in the countryside, in a city,
  in a village, in a suburb, in a harbor, in a cave, in mud, in a tree, in a kitchen, in a bedroom, in a bathroom,
  in a living room, in an office, in a classroom, in a restaurant, in a shop, in a supermarket, in a market,
  in a factory, in a warehouse, in a workshop, in a hospital, in a gym, in a stadium, in a museum, in a church,
  in a library, in a car, in a parking lot, in a cage, in a zoo, in a bowl, in a box, in a hand, in a crowd,
  at an airport, at a station, at a party, at night, at sunset, in winter, in autumn, underwater, indoors, outdoors
action: >
  standing, sitting, lying down, sleeping, walking, running, jumping, climbing, swimming, flying, riding, playing,
  eating, drinking, smiling, laughing, crying, talking, reading, writing, cooking, dancing, singing, hugging, kissing,
  waving, posing, working, shopping, fighting, grazing, catching a ball, carrying a stick, holding something,
  taking a photo, talking on the phone, using a computer, looking at the camera, wearing a hat, wearing glasses,
  wearing sunglasses, wearing a helmet, wearing a suit, wearing a dress, wearing a jacket, wearing a uniform,
  wearing a costume, wearing a backpack
# Combined with each of the first 11 colors.
colored: >
  a dog, a cat, a bird, a horse, a fish, a butterfly, a flower, a car, a truck, a bus, a boat, a bicycle, a house,
  a door, a wall, a shirt, a jacket, a dress, a hat, a shoe, a bag, a ball, a chair, a bottle, a box, a cup, a sign,
  a background, a sweater, a coat, a skirt, a scarf, a helmet, a uniform, a backpack, an umbrella, a tent, a kayak,
  a train, a motorcycle, a tractor, an airplane, a balloon, a kite, a toy, a book, a sofa, a bed, a blanket, a plate,
  a bowl, a vase, a lamp, a roof, a fence, an apple, a pepper, a rose, a leaf, a frog, a snake, a beetle, a cow
# Combined with each of the first 7 materials.
made: a bottle, a box, a bowl, a chair, a table, a bag, a cup, a toy, a wall, a floor, a fence, a bridge, a statue, a lid
# Combined with each action and each scene.
subjects: a person, a man, a woman, a child, a boy, a girl, people, a dog, a cat, a bird, a horse, dogs, children
# The hyponyms of other nouns come from WordNet.
hyponyms:
  a person: a man, a woman, a boy, a girl, a child, a baby, people, a crowd, a hiker, a cyclist, a player
  people: two people, a couple, a family, a crowd, a group of people, a person, a man, a woman, a boy, a girl, a child
  a human: a person, a man, a woman, a boy, a girl, a child, a baby, people
  a child: a boy, a girl, a baby, a toddler, children
  children: boys, girls
  a man: men, a man standing, a man sitting
  a woman: women, a woman standing, a woman sitting
  an animal: a dog, a cat, a bird, a horse, a cow, a sheep, a fish, an insect, an elephant, a bear, a monkey, a snake
  a vehicle: a car, a truck, a bus, a van, a motorcycle, a bicycle, a train, a tractor
  a car: cars, an suv, a van, a taxi
  a street: on a street, on a sidewalk
  water: in the water, in the sea, in a river, on a lake, in a pool, a wave
  food: fruit, vegetables, bread, meat, a salad, a sandwich, a pizza, a cake, soup
# Phrases that contain one of these words are excluded. Each has a common offensive, judgmental or sexual sense.
blocklist: >
  negro, nigger, niggerhead, kaffir, kafir, squaw, gypsy, gipsy, jew, jews, coon, darky, hottentot, eskimo, oriental,
  redskin, savage, midget, dwarf, pygmy, slave, idiot, moron, fat, ugly, sexy, nude, naked, sex, erotic, porn, breast,
  tit, tits, booby, pussy, cock, dick, ass, bitch, bastard, fag, faggot, dyke, dike, queer, gay, prick, hoe, rape, crotch,
  condom, vibrator, dildo, brothel, whorehouse, lingerie, terrorist, criminal, killing, raping, lynching, molesting,
  stripping, masturbating, fucking, screwing, mating, bullying, stealing, cheating, begging, misleading, staggering, blackface
