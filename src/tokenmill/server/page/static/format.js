// Numbers as the page writes them.

export const formatNumber = (value, decimals = 0) =>
  value.toLocaleString("en", { minimumFractionDigits: decimals, maximumFractionDigits: decimals });

export const formatRate = (rate) => formatNumber(rate, rate > 0 && rate < 100 ? 1 : 0);

export const formatCount = (count, noun) =>
  `${formatNumber(count)} ${noun}${count === 1 ? "" : "s"}`;
