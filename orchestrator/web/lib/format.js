// Numbers and times as text.

export const getUnixTime = () => Date.now() / 1000;

export function formatNumber(value, digits = 0) {
  if (!Number.isFinite(value)) return null;
  return value.toLocaleString("en", { minimumFractionDigits: digits, maximumFractionDigits: digits });
}

export const formatPercent = (share) => (Number.isFinite(share) ? `${Math.round(share * 100)}%` : null);
export const formatCount = (count, noun) => `${formatNumber(count)} ${noun}${count === 1 ? "" : "s"}`;

export function formatDuration(seconds) {
  if (seconds < 10) return `${Math.max(seconds, 0).toFixed(1)} s`;
  const roundedSeconds = Math.round(seconds);
  if (roundedSeconds < 60) return `${roundedSeconds} s`;
  if (roundedSeconds < 3600) return `${Math.floor(roundedSeconds / 60)} min ${roundedSeconds % 60} s`;
  if (roundedSeconds < 172800)
    return `${Math.floor(roundedSeconds / 3600)} h ${Math.floor(roundedSeconds / 60) % 60} min`;
  return `${Math.floor(roundedSeconds / 86400)} days`;
}

export function formatAge(time) {
  const seconds = getUnixTime() - time;
  if (seconds < 60) return "just now";
  if (seconds < 3600) return `${Math.floor(seconds / 60)} min ago`;
  if (seconds < 172800) return `${Math.floor(seconds / 3600)} h ago`;
  return `${Math.floor(seconds / 86400)} days ago`;
}

// The Swedish locale formats dates as ISO 8601 does.
const DATE_FORMAT = new Intl.DateTimeFormat("sv");
const TIME_FORMAT = new Intl.DateTimeFormat("en-GB", { timeStyle: "long" });

export const formatTimeOfDay = (time) => TIME_FORMAT.format(time * 1000);
export const formatTimestamp = (time) => `${DATE_FORMAT.format(time * 1000)} ${formatTimeOfDay(time)}`;

export function formatBytes(size) {
  const exponent = Math.min(Math.floor(Math.log10(Math.max(size, 1)) / 3), 4);
  return `${formatNumber(size / 1000 ** exponent, exponent ? 1 : 0)} ${["B", "kB", "MB", "GB", "TB"][exponent]}`;
}

export function formatGpuTime(seconds) {
  return seconds >= 3600 ? `${formatNumber(seconds / 3600, 1)} GPU-hours` : `${formatNumber(seconds / 60, 1)} GPU-min`;
}
