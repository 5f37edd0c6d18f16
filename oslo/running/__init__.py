"""`oslo run`: an unchanged script on several ranks, with the drop-in trainers in place of the stock ones."""
