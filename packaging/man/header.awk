# awk -f header.awk HEADER... PAGE: prints PAGE, with each header's declarations and their comments
# in place of the line @HEADER@. A comment that stands alone is a heading.

function escape(text) {
	gsub(/\\/, "\\\\e", text)
	gsub(/-/, "\\-", text)
	gsub(/\t/, "        ", text)
	gsub(/`/, "'", text)
	return "\\&" text
}

function flush(    text) {
	if (code != "")
		text = (after_heading ? "" : ".PP\n") ".EX\n" code ".EE\n"
	if (code != "" && words != "")
		text = text ".RS 4\n" words ".RE\n"
	else if (words != "")
		text = words ~ /^\\&Caveats/ ? words : ".SS " substr(words, 3)
	if (text != "")
		after_heading = text ~ /^\.SS/
	reference["@" FILENAME "@"] = reference["@" FILENAME "@"] text
	code = words = ""
}

FILENAME ~ /\.3$/ {
	printf "%s", ($0 in reference) ? reference[$0] : $0 "\n"
	next
}

# Left out: a header's opening example, its C++, and the bodies of functions.
FNR == 1 || /^namespace/ { skipping = 1 }
/Caveats first/ { skipping = 0 }
skipping { next }
/^[{]$/, /^[}]$/ { next }

!inside && /^(#|extern "C"|[}]$)/ { next }

!inside && /^$/ { flush(); next }

code == "" && (/^\/\*/ || /^ \*/) {
	sub(/^(\/\*| \*\/?) ?/, "")
	sub(/ ?\*\/$/, "")
	if (sub(/^- /, ""))
		words = words ".IP \\(bu 2\n"
	sub(/^ +/, "")
	if ($0 != "")
		words = words escape($0) "\n"
	next
}

{
	if (/[{]$/)
		inside = 1
	else if (/^[}]/)
		inside = 0
	if (sub(/^GNV_INLINE/, "__device__"))
		sub(/\)$/, ");")
	code = code escape($0) "\n"
}
