"""Real text, for verification and for measuring ranges. Trained models do things on it that random ids do not show."""

SENTENCES = (
    "OK",
    "Where can I buy a stamp after six?",
    "The committee postponed its vote, citing a report that none of its members had read.",
    "Order #48213 (2 x $19.99) ships on 3 March; track it at https://example.com/t?id=48213.",
    "for row in rows: total += row['price'] * row.get('count', 1)",
    "Le train pour Genève part à 7 h 42. 明天会下雨吗 Спасибо 🙂",
    "WARNING!!! do NOT unplug the drive... it's still syncing",
    "A glacier moves because ice deforms under its own weight, and because meltwater lets it slide over the rock. In "
    "summer the lower end loses more than snowfall replaces, so the front can retreat while the ice itself still flows "
    "downhill. Stones frozen into its base scratch the valley floor, and geologists read those marks to learn which "
    "way it went, thousands of years after it has gone.",
)

# Quantization is calibrated on these, and its loss is then measured on those above.
CALIBRATION_SENTENCES = (
    "Yes.",
    "cheap flights lisbon january",
    "What is the boiling point of ethanol?",
    "I loved the first half, but the ending made no sense at all.",
    "Preheat the oven to 220 °C and butter a shallow dish.",
    "The tenant shall give thirty days' written notice before leaving.",
    "SELECT name, COUNT(*) FROM visits GROUP BY name;",
    "Wo ist der nächste Bahnhof? ¿Cuánto cuesta? 駅はどこですか",
    "Shares fell 3.2% on Tuesday after the firm cut its forecast for 2031.",
    "lol no way, u r kidding :)",
    "Patients given the lower dose reported fewer headaches (p < 0.01).",
    "She scored twice in the last ten minutes, and the cup went to Bergen.",
    "Error 0x80: cannot open /var/log/app.log (permission denied)",
    "Who painted the ceiling, and how long did it take?",
    '"Come in," he said, without looking up from the map.',
    "A prime number has exactly two divisors: 1 and itself.",
    "Dear customer, your refund was sent today. Please allow five working days.",
    "Heavy rain will spread east overnight, clearing by noon.",
    "how to remove a red wine stain from wool",
    "The treaty of 1648 ended a war that had emptied whole provinces.",
    "Bees tell one another where flowers are by dancing on the comb.",
    "Free shipping! Blue cotton shirt, size XL, 100% organic",
    "My knee hurts when I climb stairs; should I keep running?",
    "A cache keeps recent answers close to whoever asks for them. It helps only when questions repeat, and it brings a "
    "problem of its own: once the truth changes, every copy is wrong until someone throws it away. Most outages blamed "
    "on caches are really about that moment.",
)
