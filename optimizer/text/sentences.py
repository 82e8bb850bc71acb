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
