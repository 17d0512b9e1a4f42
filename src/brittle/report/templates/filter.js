// A card is shown if it has the value that each filter has chosen.
const filters = [...document.querySelectorAll("#filters select")];
const cards = [...document.querySelectorAll(".cards > figure")].map((card) => [card, JSON.parse(card.dataset.facets)]);

function showCards() {
  const chosen = filters.filter((filter) => filter.selectedIndex > 0);
  for (const [card, facets] of cards) {
    card.hidden = !chosen.every((filter) => facets[filter.name].includes(filter.value));
  }
  document.querySelector("#count").textContent = cards.filter(([card]) => !card.hidden).length;
}

for (const filter of filters) filter.addEventListener("change", showCards);
if (cards.length) showCards(); // a browser may restore the choices of an earlier visit
